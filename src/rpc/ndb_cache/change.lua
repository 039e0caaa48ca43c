-- Takes the token ARGV[1] off each key's lock, and has the token ARGV[2] last ARGV[3] seconds or
-- more. Either may be empty. All else that a key holds is dropped. It can be repeated at will.
local remove, add = ARGV[1], ARGV[2]
local now = tonumber(redis.call('TIME')[1])
for _, key in ipairs(KEYS) do
  local lock, life, added = {'00'}, 0, tonumber(ARGV[3])
  if redis.call('GETRANGE', key, 0, 1) == '00' then
    for token in string.gmatch(redis.call('GET', key), '%.[^.]*') do
      local name, ends = string.match(token, '^%.(.+)@(%d+)$')
      -- NDB's tokens name no end. They last 64 s from the last change.
      local left = ends and ends - now or 64
      if name == add then
        added = math.max(added, left)
      elseif name ~= remove and left > 0 then
        lock[#lock + 1], life = token, math.max(life, left)
      end
    end
  end
  if add ~= '' then
    lock[#lock + 1], life = string.format('.%s@%d', add, now + added), math.max(life, added)
  end
  if life > 0 then
    redis.call('SET', key, table.concat(lock), 'EX', life)
  else
    redis.call('DEL', key)
  end
end
