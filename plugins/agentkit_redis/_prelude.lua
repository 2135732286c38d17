-- Both scripts begin with this file. KEYS[1] is the prefix of every key. ARGV holds a receipt
-- (or ''), the name of an operation, and then that operation's arguments, from position 3.
local PREFIX, call = KEYS[1], redis.call
local operations = {}

local function microseconds()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end

-- Format a number as an integer. Lua's own conversion keeps only 14 digits.
local function format_integer(number)
  return string.format('%.0f', number)
end

-- Run the operation. A call with a receipt runs once, and its retries get the saved reply.
local function run()
  local operation = operations[ARGV[2]]
  if ARGV[1] == '' then return operation() end
  local client, slot, serial, seconds = string.match(ARGV[1], '(%S+) (%S+) (%S+) (%S+)')
  local receipts = PREFIX .. 'receipts:' .. client
  local saved = call('HGET', receipts, slot)
  if saved then
    -- An equal serial is a retry. A lower one arrived late, on a connection that was abandoned.
    local last, reply = string.match(saved, '^(%d+) (.*)$')
    if tonumber(serial) <= tonumber(last) then return reply end
  end
  local reply = operation()
  call('HSET', receipts, slot, serial .. ' ' .. reply)
  call('EXPIRE', receipts, seconds)
  return reply
end

