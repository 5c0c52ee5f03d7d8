"""What do the codec, the hub and the service take?"""
