#include "store/s3/signature.hpp"

#include "aio/sha.hpp"
#include "base/text.hpp"
#include "store/s3/encodings.hpp"

#include <algorithm>

namespace dscheckpoint::store::s3 {
namespace {

constexpr std::string_view unsigned_payload = "UNSIGNED-PAYLOAD";

std::string sha256_of(std::string_view message) {
  return aio::sha_of(aio::Sha::sha256, [&](const aio::HashInput& add) { add(bytes_of(message)); });
}

// RFC 2104. OpenSSL's HMAC() would link megabytes of that library, and Windows has another API.
std::string hmac_sha256(const std::string& key, std::string_view message) {
  constexpr std::size_t block_bytes = 64;
  const auto padded_key = [&](char mask) {
    std::string block = key.size() > block_bytes ? sha256_of(key) : key;
    block.resize(block_bytes);
    for (char& byte : block) byte = static_cast<char>(byte ^ mask);
    return block;
  };
  return sha256_of(padded_key(0x5c) + sha256_of(padded_key(0x36).append(message)));
}

// Returns the value of the Host header, which leaves out the scheme's usual port.
std::string host_in(std::string_view origin) {
  const std::string_view usual_port = origin.starts_with("https:") ? ":443" : ":80";
  if (origin.ends_with(usual_port)) origin.remove_suffix(usual_port.size());
  return lower_case(origin.substr(origin.find("://") + 3));
}

std::string with_single_spaces(std::string value) {
  const auto both_spaces = [](char left, char right) { return left == ' ' && right == ' '; };
  value.erase(std::unique(value.begin(), value.end(), both_spaces), value.end());
  return trimmed(value);
}

} // namespace

void sign(HttpRequest& request, const Credentials& credentials, const std::string& region) {
  const std::string_view url = request.url;
  const std::size_t path_start = url.find('/', url.find("://") + 3);
  const std::size_t path_end = std::min(url.find('?'), url.size());
  const std::string moment = compact_iso_date(std::time(nullptr));
  Headers& headers = request.headers;
  headers["host"] = host_in(url.substr(0, path_start));
  headers["x-amz-date"] = moment;
  headers["x-amz-content-sha256"] = unsigned_payload;
  if (!credentials.token.empty()) headers["x-amz-security-token"] = credentials.token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += text("{}:{}\n", name, with_single_spaces(value));
    names += names.empty() ? name : ";" + name;
  }
  const std::string canonical_request =
      text("{}\n{}\n{}\n{}\n{}\n{}", request.method, url.substr(path_start, path_end - path_start),
           url.substr(std::min(path_end + 1, url.size())), lines, names, unsigned_payload);

  const std::string day = moment.substr(0, 8);
  const std::string scope = text("{}/{}/s3/aws4_request", day, region);
  std::string key = "AWS4" + credentials.secret;
  for (const char* part : {day.c_str(), region.c_str(), "s3", "aws4_request"}) {
    key = hmac_sha256(key, part);
  }
  const std::string signature = hmac_sha256(key, text("AWS4-HMAC-SHA256\n{}\n{}\n{}", moment, scope,
                                                      hex_text(sha256_of(canonical_request))));
  headers["authorization"] =
      text("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}", credentials.key_id,
           scope, names, hex_text(signature));
}

} // namespace dscheckpoint::store::s3
