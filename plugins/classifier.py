from inferd.sdk.scorer import Scorer as Classifier
from inferd.sdk.scorer import describe

__all__ = ["Classifier", "describe"]
