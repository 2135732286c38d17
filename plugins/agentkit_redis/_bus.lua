-- A box is a mailbox ('m:NAME') or a subscription ('s:READER'). A node is a bus with boxes open,
-- and a reader ('NODE:N') is one open box of a node.
--
-- A private box has only one reader, and its messages end with that reader. A node whose lease has
-- expired is evicted, and its private boxes are then marked as lapsed. These are the keys:
--
-- stream:BOX    The messages that have not been handled. Its consumer group records their holders.
-- box:BOX       A hash with the fields capacity, private, topic, lapsed and full_since.
-- readers:BOX   A hash of each reader's ticket, which is the number of its current wait.
-- idle:BOX      A sorted set of the readers that are waiting, by when they began.
-- topic:TOPIC   A set of the boxes that subscribe to the topic.
-- node:NODE     A hash of each reader's box.
-- nodes         A sorted set of the time at which each node's lease ends.
-- lapsed        A sorted set of the time at which each evicted node's private boxes are dropped.
-- set-aside     A stream of the messages that nobody could handle.
-- bell:NODE     The pub/sub channel on which a node's waiting readers get their messages.
local GROUP = 'agentkit'
local RETURNED = 'returned'  -- This consumer holds the messages that readers have given back.
local PUSH_BYTES = 65536  -- A larger message is not pushed. Its reader is woken, and fetches it.
local FETCH_BYTES = 262144  -- A fetch takes no further message once it has this many bytes.
local MAX_SET_ASIDE = 1000
local LEASES_KEPT = 6  -- An evicted node's private boxes are kept for this many leases.
local now_us = microseconds()
local now = math.floor(now_us / 1000)

-- Return a field of a stream's entry.
local function field(entry, name)
  local fields = entry[2]
  for at = 1, #fields, 2 do
    if fields[at] == name then return fields[at + 1] end
  end
end

-- Return up to `count` of the messages that the reader has been given and has not acknowledged.
local function pending_for(box, reader, count)
  return call('XPENDING', PREFIX .. 'stream:' .. box, GROUP, '-', '+', count, reader)
end

local function remove(box, id)
  call('XACK', PREFIX .. 'stream:' .. box, GROUP, id)
  call('XDEL', PREFIX .. 'stream:' .. box, id)
end

-- Move a message that cannot be handled to the stream `set-aside`.
local function set_aside(box, id, reason)
  local entry = call('XRANGE', PREFIX .. 'stream:' .. box, id, id)[1]
  remove(box, id)
  if entry then
    call('XADD', PREFIX .. 'set-aside', 'MAXLEN', MAX_SET_ASIDE, '*',
      'box', box, 'reason', reason, 'message', field(entry, 'message') or '')
  end
end

-- Assign a message to a reader. The delivery count is set explicitly, so that it is always one
-- more than the number of failed attempts.
local function assign(box, id, reader, count)
  call('XCLAIM', PREFIX .. 'stream:' .. box, GROUP, reader, 0, id, 'RETRYCOUNT', count, 'JUSTID')
end

-- Return the oldest message that a consumer holds, and its delivery count.
local function first_pending(box, holder)
  while true do
    local pending = pending_for(box, holder, 1)[1]
    if not pending then return end
    local entry = call('XRANGE', PREFIX .. 'stream:' .. box, pending[1], pending[1])[1]
    if entry then return entry, pending[4] end
    remove(box, pending[1])
  end
end

-- Give the reader the next message. A message that another reader gave back goes first.
local function claim_next(box, reader)
  local entry, count = first_pending(box, RETURNED)
  if entry then
    assign(box, entry[1], reader, count)
    return entry
  end
  local read = call('XREADGROUP', 'GROUP', GROUP, reader, 'COUNT', 1,
    'STREAMS', PREFIX .. 'stream:' .. box, '>')
  return read and read[1][2][1]
end

-- Release the messages that the reader holds. If `attempts` is given, the reader failed on them,
-- and a message that has failed that many times is set aside.
local function release_messages(box, reader, attempts)
  for _, pending in ipairs(pending_for(box, reader, 1000)) do
    local id, count = pending[1], pending[4]
    if attempts and count >= attempts then
      set_aside(box, id, count .. ' readers failed or died while handling it')
    else
      assign(box, id, RETURNED, attempts and count + 1 or count)
    end
  end
end

-- Push messages to waiting readers, until there are no more messages or no more readers.
local function push(box)
  while true do
    local reader = call('ZRANGE', PREFIX .. 'idle:' .. box, 0, 0)[1]
    local entry = reader and claim_next(box, reader)
    if not entry then return end
    call('ZREM', PREFIX .. 'idle:' .. box, reader)
    local text = field(entry, 'message') or ''
    local notification = reader .. ' ' .. call('HGET', PREFIX .. 'readers:' .. box, reader)
    if #text <= PUSH_BYTES then notification = notification .. ' ' .. entry[1] .. ' ' .. text end
    if call('PUBLISH', PREFIX .. 'bell:' .. string.match(reader, '^[^:]+'), notification) == 0 then
      release_messages(box, reader)
    end
  end
end

-- Messages that a reader holds do not count towards the capacity.
local function has_room(box, capacity)
  local stream = PREFIX .. 'stream:' .. box
  local length = call('XLEN', stream)
  return length < capacity or length - call('XPENDING', stream, GROUP)[1] < capacity
end

-- Try to add a message to a box. Returns 'sent', 'unknown' or 'full', or 'stalled' once the box
-- has been full and unread for `patience` milliseconds.
local function offer(box, text, patience)
  local key = PREFIX .. 'box:' .. box
  local capacity, lapsed, topic, since = unpack(
    call('HMGET', key, 'capacity', 'lapsed', 'topic', 'full_since'))
  if not capacity or (lapsed and not topic) then return 'unknown' end
  if has_room(box, tonumber(capacity)) then
    call('XADD', PREFIX .. 'stream:' .. box, '*', 'message', text)
    push(box)
    return 'sent'
  end
  if lapsed then return 'unknown' end
  if not since then call('HSET', key, 'full_since', format_integer(now)) end
  return since and now - since >= patience and 'stalled' or 'full'
end

-- When a mailbox closes, send a failure to everyone who is waiting for a reply from it.
local function refuse_requests(box, except)
  for _, entry in ipairs(call('XRANGE', PREFIX .. 'stream:' .. box, '-', '+')) do
    local decoded, request = pcall(cjson.decode, field(entry, 'message') or '')
    if decoded and type(request) == 'table' and type(request.reply_to) == 'string'
      and entry[1] ~= except then
      local name = string.sub(box, 3)
      local refusal = cjson.encode({
        performative = 'failure', sender = name, receiver = request.reply_to,
        conversation_id = request.conversation_id, protocol = request.protocol,
        content = {error = "'" .. name .. "' stopped before reading this."},
      })
      if offer('m:' .. request.reply_to, refusal, 0) == 'sent' then remove(box, entry[1]) end
    end
  end
end

-- Register a reader of a box. Returns whether the box had to be created.
local function join(node, reader, box, capacity, private, topic)
  local key = PREFIX .. 'box:' .. box
  local created = call('EXISTS', PREFIX .. 'stream:' .. box) == 0
  local outcome = redis.pcall('XGROUP', 'CREATE', PREFIX .. 'stream:' .. box, GROUP, 0, 'MKSTREAM')
  if outcome.err and not string.find(outcome.err, 'BUSYGROUP') then error(outcome) end
  call('HSETNX', key, 'capacity', capacity)
  call('HDEL', key, 'lapsed')
  if private then call('HSET', key, 'private', 1) end
  if string.sub(box, 1, 1) == 's' then
    call('HSET', key, 'topic', topic)
    call('SADD', PREFIX .. 'topic:' .. topic, box)
  end
  call('HSETNX', PREFIX .. 'readers:' .. box, reader, 0)
  call('HSET', PREFIX .. 'node:' .. node, reader, box)
  return created
end

-- Unregister a reader, and close its box if it was the last one. If `refuse` is true, the requests
-- that are left in a closed mailbox are then refused, apart from the one whose id is `except`.
local function leave(node, reader, box, attempts, refuse, except)
  local key, stream = PREFIX .. 'box:' .. box, PREFIX .. 'stream:' .. box
  call('HDEL', PREFIX .. 'node:' .. node, reader)
  if call('HDEL', PREFIX .. 'readers:' .. box, reader) == 0 then return end
  call('ZREM', PREFIX .. 'idle:' .. box, reader)
  local exists = call('EXISTS', stream) == 1
  if exists then
    release_messages(box, reader, attempts)
    call('XGROUP', 'DELCONSUMER', stream, GROUP, reader)
  end
  if call('EXISTS', PREFIX .. 'readers:' .. box) == 1 then return exists and push(box) end
  local private, topic = unpack(call('HMGET', key, 'private', 'topic'))
  call('DEL', key)
  if topic then
    call('SREM', PREFIX .. 'topic:' .. topic, box)
  elseif refuse then
    refuse_requests(box, except)
  end
  if private or call('XLEN', stream) == 0 then call('UNLINK', stream) end
end

-- Return a table of each of a node's readers and its box.
local function boxes_of(node)
  local flat, boxes = call('HGETALL', PREFIX .. 'node:' .. node), {}
  for at = 1, #flat, 2 do boxes[flat[at]] = flat[at + 1] end
  return boxes
end

-- Every operation begins with these arguments. `may_evict` is false just after an outage, when
-- every node's lease seems to have expired.
local node, may_evict = ARGV[3], ARGV[4] == '1'
local lease, attempts = tonumber(ARGV[5]), tonumber(ARGV[6])

-- Evict the nodes whose leases have expired. Such a node loses its shared mailboxes at once. Its
-- private boxes are kept for a while, since it may only be slow.
local function evict_expired()
  if not may_evict then return end
  for _, other in ipairs(call('ZRANGEBYSCORE', PREFIX .. 'nodes', '-inf', format_integer(now))) do
    if other ~= node then
      call('ZREM', PREFIX .. 'nodes', other)
      call('ZADD', PREFIX .. 'lapsed', format_integer(now + lease * LEASES_KEPT), other)
      for reader, box in pairs(boxes_of(other)) do
        if call('HEXISTS', PREFIX .. 'box:' .. box, 'private') == 1 then
          call('HSET', PREFIX .. 'box:' .. box, 'lapsed', 1)
        else
          leave(other, reader, box, attempts)
        end
      end
    end
  end
  for _, other in ipairs(call('ZRANGEBYSCORE', PREFIX .. 'lapsed', '-inf', format_integer(now))) do
    if other ~= node and not call('ZSCORE', PREFIX .. 'nodes', other) then
      call('ZREM', PREFIX .. 'lapsed', other)
      for reader, box in pairs(boxes_of(other)) do leave(other, reader, box) end
    end
  end
end

local function renew_lease()
  call('ZADD', PREFIX .. 'nodes', format_integer(now + lease), node)
end

local function acknowledge(box, ids)
  for id in string.gmatch(ids, '%S+') do remove(box, id) end
end

-- Arguments: a box, a message, and the patience in milliseconds. The reply is that of `offer`.
function operations.send()
  evict_expired()
  return cjson.encode(offer(ARGV[7], ARGV[8], tonumber(ARGV[9])))
end

-- Arguments: a topic, a message, patience and, on a later try, the boxes that were full.
-- The reply is the number of boxes that have stalled, followed by the boxes that are full.
function operations.publish()
  evict_expired()
  local reply = {0}
  local boxes = ARGV[10] and cjson.decode(ARGV[10])
    or call('SMEMBERS', PREFIX .. 'topic:' .. ARGV[7])
  for _, box in ipairs(boxes) do
    local outcome = offer(box, ARGV[8], tonumber(ARGV[9]))
    if outcome == 'full' then
      reply[#reply + 1] = box
    elseif outcome == 'stalled' then
      reply[1] = reply[1] + 1
    elseif outcome == 'unknown' then
      local reader = string.sub(box, 3)
      leave(string.match(reader, '^[^:]+'), reader, box)
    end
  end
  return cjson.encode(reply)
end

-- Argument: a reader's description, as JSON.
function operations.join()
  join(node, unpack(cjson.decode(ARGV[7])))
  renew_lease()
end

-- Arguments: a reader, its box, the ids that it has handled, a ticket and a count.
-- The reply alternates ids and messages. An empty reply means that the reader is now waiting, and
-- 0 means that it is unknown. What it already holds comes first, so a lost reply loses nothing.
function operations.fetch()
  local reader, box, count = ARGV[7], ARGV[8], tonumber(ARGV[11])
  call('ZREM', PREFIX .. 'idle:' .. box, reader)
  acknowledge(box, ARGV[9])
  if call('HEXISTS', PREFIX .. 'readers:' .. box, reader) == 0
    or call('EXISTS', PREFIX .. 'stream:' .. box) == 0 then
    return 0
  end
  call('HDEL', PREFIX .. 'box:' .. box, 'full_since')
  release_messages(box, reader)
  local reply, bytes = {}, 0
  while #reply < count * 2 and bytes < FETCH_BYTES do
    local entry = claim_next(box, reader)
    if not entry then break end
    local text = field(entry, 'message') or ''
    reply[#reply + 1] = entry[1]
    reply[#reply + 1] = text
    bytes = bytes + #text
  end
  if #reply == 0 then
    call('HSET', PREFIX .. 'readers:' .. box, reader, ARGV[10])
    call('ZADD', PREFIX .. 'idle:' .. box, format_integer(now_us), reader)
  else
    push(box)
  end
  return reply
end

-- The reader has stopped waiting. Arguments: a reader, its box, and the ids that it has handled.
function operations.stop_waiting()
  local reader, box = ARGV[7], ARGV[8]
  call('ZREM', PREFIX .. 'idle:' .. box, reader)
  acknowledge(box, ARGV[9])
  if call('EXISTS', PREFIX .. 'stream:' .. box) == 1 then
    release_messages(box, reader)
    push(box)
  end
end

-- Set a malformed message aside. Arguments: a box, an id and a reason.
function operations.reject()
  set_aside(ARGV[7], ARGV[8], ARGV[9])
end

-- Arguments: a reader, its box, the ids that it has handled, the one that it has not (or ''),
-- and whether it failed on that one.
function operations.leave()
  acknowledge(ARGV[8], ARGV[9])
  leave(node, ARGV[7], ARGV[8], ARGV[11] == '1' and attempts, true, ARGV[10])
  if call('EXISTS', PREFIX .. 'node:' .. node) == 0 then call('ZREM', PREFIX .. 'nodes', node) end
end

-- Renew the node's lease. The reply is the number of its readers, or -1 if it had been evicted.
function operations.heartbeat()
  local lapsed = call('ZREM', PREFIX .. 'lapsed', node) == 1
  local readers = call('HLEN', PREFIX .. 'node:' .. node)
  if readers > 0 then renew_lease() end
  evict_expired()
  call('PUBLISH', PREFIX .. 'bell:' .. node, '')
  return lapsed and -1 or readers
end

-- Make the server's list of a node's readers match the node's own. Arguments, as JSON: the
-- descriptions of its open readers, and the readers that are opening or closing. The reply lists
-- the readers whose box had been lost.
function operations.restore()
  local stale, lost = boxes_of(node), {}
  for _, description in ipairs(cjson.decode(ARGV[7])) do
    stale[description[1]] = nil
    if join(node, unpack(description)) then lost[#lost + 1] = description[1] end
    renew_lease()
  end
  for _, reader in ipairs(cjson.decode(ARGV[8])) do stale[reader] = nil end
  for reader, box in pairs(stale) do leave(node, reader, box) end
  return lost
end

