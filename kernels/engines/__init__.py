"""The fused mixture-of-experts kernels of the installed vLLM and SGLang, declared to the tuner."""
