from gpu_regime.core.roofline.gains import Gain

__all__ = ["Gain"]
