"""The JSON format of a model, version 3. Start with `document`.

Once released, a version's keys never change. Version 2, which is still read, lacks "label", "validation",
"calibration", "distributions" and each feature's "derivation".
"""
