# Downloads distilgpt2 from Hugging Face, and needs the lora extra.
name: distilgpt2-lora
model: {name: "hf:distilbert/distilgpt2", lora_rank: 8}
data: {name: text, path: docs, sequence_length: 128}
