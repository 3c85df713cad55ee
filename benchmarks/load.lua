-- Sends the prepared requests round-robin, and validates every response.
-- Arguments: a file of raw requests separated by NUL, a marker that each response must contain, its count (0 for at
-- least once), the expected status, and "once" to stop after one response per request.

local threads, requests, request_index = {}, {}, 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for raw in file:read("*a"):gmatch("%Z+") do table.insert(requests, raw) end
  file:close()
  marker, marker_count, expected_status, failure_count = args[2], tonumber(args[3]), tonumber(args[4]), 0
  remaining_count = args[5] == "once" and #requests or math.huge
end

function request()
  request_index = request_index % #requests + 1
  return requests[request_index]
end

function response(status, headers, body)
  local match_count, position = marker == "" and 1 or 0, marker ~= "" and body:find(marker, 1, true)
  while position do
    match_count, position = match_count + 1, body:find(marker, position + 1, true)
  end
  -- Request N carries the token of user N, so a reply that names an owner must name that one.
  local owner = body:find("account-user", 1, true) and body:match("account%-user(%d+)")
  if status ~= expected_status or match_count == 0 or (marker_count > 0 and match_count ~= marker_count)
    or (owner and owner ~= body:match('"id": ?(%d+)')) then
    failure_count = failure_count + 1
  end
  remaining_count = remaining_count - 1
  if remaining_count == 0 then
    io.write(string.format("\nRESULT %d %d\n", #requests, failure_count))
    os.exit(0)
  end
end

function done(summary, latency)
  local errors = summary.errors
  local total_failures = threads[1]:get("failure_count")
    + errors.connect + errors.read + errors.write + errors.timeout
  local p50, p99 = latency:percentile(50), latency:percentile(99)
  io.write(string.format("\nRESULT %d %d %d %d\n", summary.requests, total_failures, p50, p99))
end
