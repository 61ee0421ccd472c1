"""Whole schedules, which take a naive program to matrix instructions."""
