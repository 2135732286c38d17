import pluggy
from agentkit._ports._store import store_key
from agentkit._values._extras import require
from agentkit._values._json import digest, from_json, new_id, to_data, to_json
hookimpl = pluggy.HookimplMarker("agentkit")
