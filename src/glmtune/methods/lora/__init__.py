"""LoRA, DoRA and rsLoRA: `method` sets them up through peft, `fused` is the fast forward pass, `merging` exports."""
