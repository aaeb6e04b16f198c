"""The calls on which we disagree with CUDA, each with its reason. Any other fails the sweep."""

KNOWN = {
    "repairs": {
        f"device addbmm_ stt {places}": "The sample grows a 0-dim destination, whose new elements "
        "are uninitialised, so no two runs agree"
        for places in ("001", "010", "100", "00h", "0h0", "h00", "0hh", "h0h", "hh0")
    }
    | {
        f"device float_power ss {places}": "An NPU has no float64, and takes this one from the host"
        for places in ("0h", "h0")
    },
    "simulator": {
        "dtype nn.functional.conv3d ttt bfloat16@2": "Every convolution is one operator, and CUDA "
        "takes a bias of another dtype in only some of them",
        **{
            f"dtype nn.functional.pdist t {dtype}": "The sample has a single point, for which CUDA "
            "returns before it finds that it has no kernel"
            for dtype in ("float16", "bfloat16")
        },
        **{
            f"dtype scatter_reduce.{name} ttt bool": "CUDA has this kernel for bool in some "
            "samples and not in others, and a rule needs them to agree"
            for name in ("amin", "amax")
        },
    },
}
