"""Experiments that consist of several runs, and their HTML reports."""
