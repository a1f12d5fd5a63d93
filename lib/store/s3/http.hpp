// One signed HTTP exchange, through libcurl.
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

struct HttpRequest {
  std::string method;
  std::string url; // signed as it is written, so its query is sorted and all of it is encoded
  std::vector<std::string> headers;
  std::span<const std::byte> body;
  std::span<std::byte> into; // takes the body of a success, if it is not empty
  std::uint64_t most_bytes;  // of any other body
  std::string region;
  std::string key_id;
  std::string secret;
  std::string ca_bundle;
  Clock::duration stall_timeout;
};

struct HttpReply {
  long status = 0;
  std::string failure;                        // why there is no whole reply
  bool hopeless = false;                      // the failure would come again
  std::map<std::string, std::string> headers; // by their names in lower case
  std::string body;
  std::size_t filled_bytes = 0; // of `into`

  [[nodiscard]] std::string header(const std::string& name) const;
};

// `watch` hears how long nothing has moved, about twenty times a second, and may throw.
HttpReply perform(const HttpRequest& request, const std::function<void(Clock::duration)>& watch);

std::string percent_encode(std::string_view bytes, bool keep_slashes = false);
std::string percent_decode(std::string_view encoded); // as in a form, where + is a space
std::optional<std::time_t> parse_http_date(const std::string& spelling);
std::optional<std::time_t> parse_iso_date(const std::string& spelling);

} // namespace dscheckpoint::store::s3
