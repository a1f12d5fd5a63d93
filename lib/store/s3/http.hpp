// One HTTP exchange, through libcurl.
#pragma once

#include <chrono>
#include <ctime>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace dscheckpoint::store::s3 {

using Clock = std::chrono::steady_clock;

using Headers = std::map<std::string, std::string>; // by their names in lower case

// The certificates that a server's must descend from. If both are empty, libcurl's defaults apply.
struct Trust {
  std::string file;
  std::string folder;
};

struct HttpRequest {
  std::string method;
  std::string url;
  Headers headers;
  std::span<const std::byte> body;
  std::span<std::byte> into; // takes the body of a success, if it is not empty
  std::uint64_t most_bytes;  // of any other body
  Trust trust;
  Clock::duration stall_timeout;
};

struct HttpReply {
  long status = 0;
  std::string failure;   // why there is no whole reply
  bool hopeless = false; // the failure would come again
  Headers headers;
  std::string body;
  std::size_t filled_bytes = 0; // of `into`

  [[nodiscard]] std::string header(const std::string& name) const;
};

// `watch` hears how long nothing has moved, about twenty times a second, and may throw.
HttpReply perform(const HttpRequest& request, const std::function<void(Clock::duration)>& watch);

std::string percent_encode(std::string_view bytes, bool keep_slashes = false);
std::string percent_decode(std::string_view encoded); // as in a form, where + is a space
std::optional<std::time_t> parse_http_date(const std::string& spelling);

} // namespace dscheckpoint::store::s3
