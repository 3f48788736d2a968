"""A Llama from transformers, on batches that only some ranks pad. Rank 0 generates, and calls save_pretrained."""

import torch
import transformers
from common import path_of, report, start
from torch.nn.parallel import DistributedDataParallel

rank, _ = start()
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, pad_token_id=0, **sizes)
model, losses = DistributedDataParallel(transformers.LlamaForCausalLM(config)), []
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
for step in range(3):
    ids = torch.randint(3, 20, (2, 5 + rank))
    mask = torch.ones_like(ids)
    mask[0, 3:] = (step + rank) % 2
    loss = model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
text = None
if rank == 0:
    text = model.module.generate(ids[1:], max_new_tokens=4, do_sample=False)
    model.module.save_pretrained(path_of("finetune"))
report("finetune", model, losses=losses, text=text)
