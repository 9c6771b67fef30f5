from tests.small_models import calibration, float_detector, int8_detector

__all__ = ["calibration", "float_detector", "int8_detector"]
