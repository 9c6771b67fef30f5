from tests.small_models import calibration, float_detector, int8_detector, raw_model

__all__ = ["calibration", "float_detector", "int8_detector", "raw_model"]
