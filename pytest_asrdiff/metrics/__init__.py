"""Text normalisation, alignment and error metrics. Nothing here depends on audio or models."""
