from agentkit._backends._memory_bus import MemoryBus
from agentkit._backends._memory_store import MemoryStore
from agentkit._ports._bus import Bus, Inbox
from agentkit._ports._model import Embedder, Model, ModelChoice, StreamingModel, Tier
from agentkit._ports._store import Append, Check, Delete, Entry, Put, Store, Write
from agentkit._values._chat import *
from agentkit._values._errors import *
from agentkit._values._message import Message, Performative
from agentkit._values._trust import Trust
from agentkit._values._usage import Price, Usage
