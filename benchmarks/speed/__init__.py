"""How long is a step on a slow link?"""
