// What the environment and the AWS profile say about reaching a bucket.
#pragma once

#include "store/bucket/bucket.hpp"
#include "store/s3/http.hpp"

#include <map>
#include <string>

namespace dscheckpoint::store::s3 {

// A profile's settings by name. A nested one, such as addressing_style under s3, has a dotted name.
using Profile = std::map<std::string, std::string>;

struct Settings {
  Settings(); // reads them, and refuses what is wrong

  std::string profile_name;
  Profile profile;
  std::string endpoint; // empty for AWS itself
  std::string region;
  std::string addressing_style; // "auto", "path" or "virtual"
  Trust trust;
  unsigned most_attempts;

  [[nodiscard]] std::string of_profile(const std::string& name) const;
  [[nodiscard]] std::string url_of(const std::string& bucket, const std::string& in_region) const;
};

using bucket::variable;

bool is_region(std::string_view name);

} // namespace dscheckpoint::store::s3
