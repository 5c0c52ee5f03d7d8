# Downloads SmolLM2 from Hugging Face, and needs the lora extra. Point data.path at your examples.
name: smollm2-chat
model: {name: "hf:HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank: 8}
data: {name: text, path: examples.jsonl}
training: {precision: auto}
