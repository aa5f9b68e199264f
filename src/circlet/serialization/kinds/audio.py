"""Schemas of the audio models."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema("sound cascade", "circlet.cascade.audio_model:AudioCascade"),
    ModelSchema("sound pass", "circlet.cascade.audio_model:AudioPass"),
    ModelSchema(
        "sound gate",
        "circlet.cascade.audio_model:BandGate",
        {
            "from_levels": "snr_weights",
            "from_doubts": "noise_feature_weights",
            "places": "band_bias",
            "from_below": "lower_gate_weights",
            "in_time": "temporal_weights",
            "from_mean": "mean_weights",
        },
    ),
    ModelSchema("speech model", "circlet.cascade.speech_model:SpeechModel"),
    ModelSchema("speech head", "circlet.cascade.speech_model:SpeechHead"),
    ModelSchema("speech block", "circlet.cascade.speech_model:RecurrentBlock"),
    ModelSchema("speech layer", "circlet.cascade.speech_model:AffineLayer"),
)
