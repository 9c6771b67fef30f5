from tests.small_models import float_detector

__all__ = ["float_detector"]
