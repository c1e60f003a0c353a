"""Distillation: a run whose labels are a teacher's predictions."""
