// Requests to one bucket: signing, retries, and errors that say what to do.
#pragma once

#include "store/bucket/pacing.hpp"
#include "store/s3/credentials.hpp"
#include "store/s3/http.hpp"
#include "store/s3/knowledge.hpp"
#include "store/s3/xml.hpp"

#include <atomic>
#include <set>

namespace dscheckpoint::store::s3 {

struct Request {
  const char* operation; // S3's name for it
  const char* method;
  std::string key;
  std::map<std::string, std::string> query = {};
  Headers headers = {};
  std::span<const std::byte> body = {};
  std::span<std::byte> into = {}; // to be filled exactly
  std::uint64_t most_bytes = 0;   // of a reply that may be larger than any XML
  const char* result = nullptr;   // the root element of a success; a reply without it has failed
  std::set<long> answers = {};    // the statuses that are returned like a success
  bool is_trial = false; // its checksum is wrong on purpose, so a 400 or 501 is returned too
};

struct Reply : HttpReply {
  Element xml;
  std::string code; // S3's, if it is an error
  unsigned attempts = 1;

  [[nodiscard]] bool is_checksum_mismatch() const;
};

using bucket::Patience;

// It lasts as long as its context. Threads may share it.
class Client {
public:
  explicit Client(const bucket::Bucket& bucket);

  Reply send(const Request& request, Patience patience);
  [[noreturn]] void reject(const Request& request, const Reply& reply) const;

  [[nodiscard]] std::string place() const { return settings_.endpoint + " " + bucket_.name(); }
  [[nodiscard]] Knowledge& knowledge() const { return knowledge_; }
  [[nodiscard]] unsigned most_attempts() const { return settings_.most_attempts.value_or(10); }
  [[nodiscard]] bool is_answering() const { return health_ == Health::sound; }

private:
  enum class Health { sound, doubtful, down };

  [[nodiscard]] std::chrono::milliseconds timeout_for(Patience patience) const;
  Reply attempt(const Request& request, const Credentials& credentials, Patience patience);
  template <class Wait> void note_if_given_up(Clock::time_point silent_since, const Wait& wait);
  bool follow_region(const Reply& reply, const Credentials& credentials, Patience patience);

  const bucket::Bucket& bucket_;
  Settings settings_;
  CredentialSource credentials_;
  Knowledge& knowledge_;
  bucket::Pacing pacing_;
  std::atomic<Health> health_{Health::sound};
};

} // namespace dscheckpoint::store::s3
