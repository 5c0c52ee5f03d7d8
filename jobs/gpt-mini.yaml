# A small language model from scratch. The path is a text file, or a folder of them.
name: gpt-mini
model: {name: gpt-mini}
data: {name: text, path: docs}
