// The keys that sign requests. None of this asks a metadata service.
#pragma once

#include "store/s3/settings.hpp"

#include <chrono>
#include <functional>
#include <optional>

namespace dscheckpoint::store::s3 {

struct Credentials {
  std::string key_id;
  std::string secret;
  std::string token;

  bool operator==(const Credentials&) const = default;
};

// Where they come from: the variables, the profile, or a command.
class CredentialSource {
public:
  explicit CredentialSource(const Settings& settings); // refuses if there is none

  // A command is run again before its credentials expire, and if they are the `rejected` ones.
  // It is killed after `timeout`, or when `heed`, which is called during any wait, throws.
  [[nodiscard]] Credentials get(const std::optional<Credentials>& rejected,
                                std::chrono::milliseconds timeout,
                                const std::function<void()>& heed) const;

private:
  Credentials fixed_;
  std::string command_;
  std::string profile_name_;
};

} // namespace dscheckpoint::store::s3
