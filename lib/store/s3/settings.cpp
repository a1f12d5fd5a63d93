#include "store/s3/settings.hpp"

#include "aio/file.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "store/s3/encodings.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

namespace dscheckpoint::store::s3 {
namespace {

std::string first_of(std::initializer_list<std::string> choices) {
  const auto* const found = std::ranges::find(choices, false, &std::string::empty);
  return found == choices.end() ? "" : *found;
}

std::string read_if_present(const char* override_name, const char* usual) {
  constexpr std::uint64_t most_bytes = 16 << 20;
  const std::string named = variable(override_name);
  const aio::Path home = aio::home_folder("");
  if (named.empty() && home.empty()) return {};
  aio::Context context({});
  const auto file = aio::File::open_if_present(
      context, named.empty() ? home / usual : aio::locate(from_utf8(named)), aio::Access::read);
  if (!file) return {};
  check_limit("the size of an AWS settings file", file->status().size_bytes, most_bytes);
  std::string content(file->status().size_bytes, '\0');
  file->read(0, std::as_writable_bytes(std::span(content)));
  return content.starts_with("\xEF\xBB\xBF") ? content.substr(3) : content;
}

// Returns whether the file has the section.
bool read_section(const std::string& content, const std::string& wanted, Profile& profile) {
  std::istringstream lines(content);
  bool found = false;
  bool inside = false;
  std::string outer; // the last name that had no value, with a dot
  std::size_t outer_indent = 0;
  for (std::string raw; std::getline(lines, raw);) {
    const std::string line = trimmed(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    const std::size_t indent = raw.find(line[0]);
    if (indent <= outer_indent) outer.clear();
    if (line[0] == '[') {
      inside = trimmed(line.substr(1, line.find(']') - 1)) == wanted;
      found = found || inside;
    } else if (const std::size_t equals = line.find('='); inside && equals != line.npos) {
      std::string name = trimmed(line.substr(0, equals));
      for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
      const std::string value = profile[outer + name] = trimmed(line.substr(equals + 1));
      if (!value.empty() || !outer.empty()) continue;
      outer = name + ".";
      outer_indent = indent;
    }
  }
  return found;
}

// Returns the file in which this system keeps the certificates that it trusts, or "".
std::string system_certificates() {
  for (const char* usual : {
           "/etc/ssl/certs/ca-certificates.crt",                // Debian, Ubuntu, Arch
           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora, RHEL
           "/etc/pki/tls/certs/ca-bundle.crt",                  // their older name
           "/etc/ssl/ca-bundle.pem",                            // SUSE
           "/etc/ssl/cert.pem",                                 // Alpine, macOS
       }) {
    // On Windows these paths are not absolute, and any user could create them.
    std::error_code error;
    if (aio::Path(usual).is_absolute() && std::filesystem::exists(usual, error)) return usual;
  }
  return {};
}

// AWS's settings replace all other certificates. OpenSSL's variables each replace one default.
Trust trust_for(const std::string& profiles_bundle) {
  const std::string bundle =
      first_of({variable("AWS_CA_BUNDLE"), profiles_bundle, variable("REQUESTS_CA_BUNDLE")});
  if (!bundle.empty()) {
    std::error_code error;
    const bool is_folder = std::filesystem::is_directory(from_utf8(bundle), error);
    return is_folder ? Trust{.folder = bundle} : Trust{.file = bundle};
  }
  const std::string file = variable("SSL_CERT_FILE");
  return {file.empty() ? system_certificates() : file, variable("SSL_CERT_DIR")};
}

} // namespace

bool is_region(std::string_view name) {
  return !name.empty() && name.size() <= 64 && std::ranges::all_of(name, [](unsigned char each) {
    return std::isalnum(each) != 0 || each == '-' || each == '_';
  });
}

Settings::Settings()
    : profile_name(
          first_of({variable("AWS_PROFILE"), variable("AWS_DEFAULT_PROFILE"), "default"})) {
  const std::string config = read_if_present("AWS_CONFIG_FILE", ".aws/config");
  const std::string secrets = read_if_present("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
  if (profile_name == "default") read_section(config, profile_name, profile);
  const bool configured = read_section(config, "profile " + profile_name, profile);
  if (!read_section(secrets, profile_name, profile) && !configured && profile_name != "default") {
    refuse("there is no AWS profile {}", quote(profile_name));
  }
  Profile services;
  read_section(config, "services " + of_profile("services"), services);
  endpoint = first_of({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                       services["s3.endpoint_url"], of_profile("endpoint_url")});
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const bool is_http = endpoint.starts_with("http://") || endpoint.starts_with("https://");
  if (!endpoint.empty() && (!is_http || endpoint.find_first_of("@?#") != endpoint.npos)) {
    refuse("the S3 endpoint must start with http:// or https://, and have no user or query");
  }
  region = first_of(
      {variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"), of_profile("region"), "us-east-1"});
  if (!is_region(region)) refuse("{} is not the name of a region", quote(region));
  addressing_style = first_of(
      {variable("DSCHECKPOINT_S3_ADDRESSING_STYLE"), of_profile("s3.addressing_style"), "auto"});
  if (addressing_style != "auto" && addressing_style != "path" && addressing_style != "virtual") {
    refuse("the addressing style is {}, and must be auto, path or virtual",
           quote(addressing_style));
  }
  if (!endpoint.starts_with("http://")) trust = trust_for(of_profile("ca_bundle"));
  const std::string attempts = first_of({variable("AWS_MAX_ATTEMPTS"), of_profile("max_attempts")});
  most_attempts =
      std::max(1U, static_cast<unsigned>(bucket::positive_setting("max_attempts", attempts, 10)));
}

std::string Settings::of_profile(const std::string& name) const {
  const auto found = profile.find(name);
  return found == profile.end() ? "" : found->second;
}

std::string Settings::url_of(const std::string& bucket, const std::string& in_region) const {
  const std::string base = !endpoint.empty() ? endpoint
                                             : text("https://s3.{}.amazonaws.com{}", in_region,
                                                    in_region.starts_with("cn-") ? ".cn" : "");
  // AWS's certificate does not cover a name with dots.
  const bool fits_host = bucket.find_first_of("._ABCDEFGHIJKLMNOPQRSTUVWXYZ") == bucket.npos;
  const bool in_host =
      addressing_style == "auto" ? endpoint.empty() && fits_host : addressing_style == "virtual";
  if (!in_host) return text("{}/{}", base, bucket);
  return std::string(base).insert(base.find("://") + 3, bucket + ".");
}

} // namespace dscheckpoint::store::s3
