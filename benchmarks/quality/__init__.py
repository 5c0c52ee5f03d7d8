"""What does compression cost in quality?"""
