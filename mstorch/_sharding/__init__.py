"""Layouts, operator signatures and the redistribution planner: pure functions of shapes."""
