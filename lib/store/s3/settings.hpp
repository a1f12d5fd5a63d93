// What the environment and the AWS profile say about reaching a bucket.
#pragma once

#include <chrono>
#include <map>
#include <string>

namespace dscheckpoint::store::s3 {

// A profile's settings by name. A nested one, such as addressing_style under s3, has a dotted name.
using Profile = std::map<std::string, std::string>;

struct Settings {
  explicit Settings(std::string url_scheme = "s3"); // reads them, and refuses what is wrong

  std::string scheme;
  std::string profile_name;
  Profile profile;
  std::string endpoint; // empty for AWS itself
  std::string region;
  std::string addressing_style; // "auto", "path" or "virtual"
  std::string ca_bundle;
  unsigned most_attempts;
  std::chrono::milliseconds stall_timeout;
  std::chrono::milliseconds lease; // a save that is silent for this long counts as abandoned
  bool single_writer;              // conditions are checked here, and not by the server

  [[nodiscard]] bool has_gateway() const { return scheme != "s3"; }
  [[nodiscard]] std::string of_profile(const std::string& name) const;
  [[nodiscard]] std::string url_of(const std::string& bucket, const std::string& in_region) const;

private:
  void read_aws_settings();
};

std::string variable(const char* name); // empty if it is not set
bool is_region(std::string_view name);

} // namespace dscheckpoint::store::s3
