"""Timing cugemm beside other runtimes, each in a process of its own.

Every such process imports this file, and is charged for it, so it stays empty.
"""
