"""The calls on which we disagree with CUDA, each with its reason. Any other fails the sweep."""

KNOWN = {
    "repairs": {
        f"device addbmm_ stt {places}": "The sample grows a 0-dim destination, whose new elements "
        "are uninitialised, so no two runs agree"
        for places in ("100", "h00", "h0h", "hh0")
    },
    "simulator": {},
}
