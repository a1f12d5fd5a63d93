// What the environment and the AWS profile say about reaching a bucket.
#pragma once

#include "store/bucket/bucket.hpp"
#include "store/s3/http.hpp"
#include "store/s3/profiles.hpp"

#include <map>
#include <string>

namespace dscheckpoint::store::s3 {

struct Settings {
  explicit Settings(const std::string& bucket); // reads them, and refuses what is wrong

  std::string profile_name;
  Profile in_config;      // the profile's part of ~/.aws/config
  Profile in_credentials; // and of ~/.aws/credentials, which overrides it
  std::string endpoint;   // empty for AWS itself
  std::string region;
  std::string addressing_style; // "auto", "path" or "virtual"
  Trust trust;
  bool uses_fips = false;
  bool uses_dual_stack = false;
  std::optional<unsigned> most_attempts;

  [[nodiscard]] std::string of_profile(const std::string& name) const;
  [[nodiscard]] std::string url_of(const std::string& bucket, const std::string& in_region) const;
};

using bucket::variable;

bool is_region(std::string_view name);

} // namespace dscheckpoint::store::s3
