"""An LSTM on packed sequences of each rank's own lengths, with SGD written by hand."""

import torch
import torch.nn.functional as F
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(9, 6), nn.LSTM(6, 8), nn.Linear(8, 4)

    def forward(self, sentences):
        packed = nn.utils.rnn.pack_sequence([self.embed(words) for words in sentences], enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])


rank, _ = start()
model, losses = DistributedDataParallel(Tagger()), []
for _ in range(3):
    sentences = [torch.randint(9, (int(length),)) for length in torch.randint(2, 6, (3,))]
    model.zero_grad()
    (loss := F.cross_entropy(model(sentences), torch.randint(4, (3,)))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-0.5)
    losses.append(loss.item())
if rank == 0:
    torch.save(model.state_dict(), path_of("recurrent.pt"))
report("recurrent", model, losses=losses)
