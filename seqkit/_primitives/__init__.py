"""The few ops that call a back end, each with its shape rule and gradient. All others are written in these."""
