"""Lower pretrained DistilGPT-2, unedited, to a Snapdragon 8 Gen 3, and predict the next token on the HTP emulator."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lowerkit import qnn

MODEL_NAME = "distilbert/distilgpt2"
TOKEN_COUNT = 32
TEXT = (
    "After a long day of walking through the old town, we sat down in a small restaurant by the river, "
    "looked at the menu, and ordered a bottle of red wine."
)

tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, use_cache=False).eval()
input_ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :TOKEN_COUNT]

lowered = qnn.lower(model, (input_ids,), target="SM8650", precision="fp16")
print(lowered.report)
print("saved", lowered.save("distilgpt2.pte"))

with torch.no_grad():
    eager_tokens = model(input_ids).logits.argmax(-1)[0]
htp_tokens = lowered.run(input_ids).logits.argmax(-1)[0]
print("prompt:", tokenizer.decode(input_ids[0]))
print(f"next token: eager {tokenizer.decode(eager_tokens[-1])!r}, HTP {tokenizer.decode(htp_tokens[-1])!r}")
print(f"they agree at {int((eager_tokens == htp_tokens).sum())} of {TOKEN_COUNT} positions")
