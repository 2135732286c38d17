-- The store uses these keys:
--
-- value:KEY   '<version>,<JSON>'
-- log:KEY     a list of JSON items
-- keys        a sorted set of the keys that have a value
-- revision    the last version given out

function operations.get()
  return call('GET', PREFIX .. 'value:' .. ARGV[3])
end

-- Arguments: the two ends of a range of keys, and a count. Returns pairs of a key and its value.
function operations.list()
  local rows = call('ZRANGEBYLEX', PREFIX .. 'keys', ARGV[3], ARGV[4], 'LIMIT', 0, ARGV[5])
  for at, key in ipairs(rows) do
    local value = call('GET', PREFIX .. 'value:' .. key)
    if not value then
      return redis.error_reply(
        'ERR a value was evicted or deleted. Set maxmemory-policy noeviction')
    end
    rows[at] = {key, value}
  end
  return rows
end

-- Arguments: a key, and the first and last positions.
function operations.read()
  return call('LRANGE', PREFIX .. 'log:' .. ARGV[3], ARGV[4], ARGV[5])
end

-- Returns the server's time, in microseconds since the epoch.
function operations.now()
  return format_integer(microseconds())
end

-- Arguments, for each write: its kind, key and expectation (or ''), a count, and that many texts.
-- The reply is the revision, or minus the number of the first write whose expectation failed.
function operations.commit()
  local starts, puts, at = {}, false, 3
  while at <= #ARGV do
    local kind, key, expect = ARGV[at], ARGV[at + 1], ARGV[at + 2]
    starts[#starts + 1] = at
    local found
    -- Redis undoes nothing, so a key of the wrong type must fail here, before any write.
    if kind == 'Append' then
      found = call('LLEN', PREFIX .. 'log:' .. key)
    elseif expect ~= '' then
      found = string.match(call('GETRANGE', PREFIX .. 'value:' .. key, 0, 20), '^%d+') or 0
    end
    if expect ~= '' and tonumber(found) ~= tonumber(expect) then return format_integer(-#starts) end
    puts = puts or kind == 'Put'
    at = at + 4 + ARGV[at + 3]
  end
  call('ZCARD', PREFIX .. 'keys')  -- This too only checks the key's type.

  local revision = call('GET', PREFIX .. 'revision') or '0'
  if puts then
    -- Versions follow the clock, so a server that lost its last writes never repeats one.
    revision = format_integer(math.max(revision + 1, microseconds()))
    call('SET', PREFIX .. 'revision', revision)
  end
  for _, start in ipairs(starts) do
    local kind, key = ARGV[start], ARGV[start + 1]
    if kind == 'Put' then
      call('SET', PREFIX .. 'value:' .. key, revision .. ',' .. ARGV[start + 4])
      call('ZADD', PREFIX .. 'keys', 0, key)
    elseif kind == 'Append' then
      for item = start + 4, start + 3 + ARGV[start + 3] do
        call('RPUSH', PREFIX .. 'log:' .. key, ARGV[item])
      end
    elseif kind == 'Delete' then
      call('UNLINK', PREFIX .. 'value:' .. key, PREFIX .. 'log:' .. key)
      call('ZREM', PREFIX .. 'keys', key)
    end
  end
  return revision
end

-- Arguments: a cursor and a pattern. Returns the next cursor, and some keys that match.
function operations.scan()
  return call('SCAN', ARGV[3], 'MATCH', ARGV[4], 'COUNT', 1000)
end

-- Arguments: the least that the revision may be, and then pairs of a key and its stored value.
function operations.import()
  local revision = call('GET', PREFIX .. 'revision') or '0'
  call('SET', PREFIX .. 'revision', format_integer(math.max(tonumber(revision), tonumber(ARGV[3]))))
  for at = 4, #ARGV, 2 do
    call('SET', PREFIX .. 'value:' .. ARGV[at], ARGV[at + 1])
    call('ZADD', PREFIX .. 'keys', 0, ARGV[at])
  end
end

