"""Keeping an optimizer's update from running out of memory."""
