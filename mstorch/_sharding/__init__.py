"""Layouts, operator signatures and the move planner: pure functions of shapes."""
