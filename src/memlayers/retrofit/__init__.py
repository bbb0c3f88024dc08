"""Gives a trained model new memory layers, and teaches them. See docs/retrofit.md."""

from memlayers.retrofit.run import retrofit
from memlayers.retrofit.surgery import load_teacher, start_student

__all__ = ["load_teacher", "retrofit", "start_student"]
