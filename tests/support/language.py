"""A little text, and a tiny Hugging Face model that needs no download."""

import random

WORDS = ["the", "worker", "sends", "a", "gradient", "naïve", "block", "to", "its", "peer"]


def sentences(count, seed=0):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS, k=8)) + ".\n" for _ in range(count)]


def text_data(folder, count=1500):
    (folder / "text.txt").write_text("".join(sentences(count)))
    return {"name": "text", "path": str(folder / "text.txt"), "sequence_length": 32}


def write_tiny_llama(folder, longest=64):
    import tokenizers
    import torch
    import transformers

    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(
        sentences(50), 300, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=learner._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=320,
        num_hidden_layers=2,
        max_position_embeddings=longest,
        tie_word_embeddings=True,
        **sizes,
    )
    torch.manual_seed(7)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
