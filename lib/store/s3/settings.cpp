#include "store/s3/settings.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "store/s3/encodings.hpp"

#include <algorithm>
#include <array>
#include <cctype>

namespace dscheckpoint::store::s3 {
namespace {

std::string first_of(std::initializer_list<std::string> choices) {
  const auto* const found = std::ranges::find(choices, false, &std::string::empty);
  return found == choices.end() ? "" : *found;
}

bool is_true(const std::string& setting) { return lower_case(setting) == "true"; }

// Returns the domain of Amazon's endpoints in the partition that holds `region`.
std::string_view domain_of(std::string_view region) {
  constexpr std::array<std::array<std::string_view, 2>, 6> partitions{{
      {"cn-", "amazonaws.com.cn"},
      {"eusc-", "amazonaws.eu"},
      {"us-iso-", "c2s.ic.gov"},
      {"us-isob-", "sc2s.sgov.gov"},
      {"eu-isoe-", "cloud.adc-e.uk"},
      {"us-isof-", "csp.hci.ic.gov"},
  }};
  for (const auto& [prefix, domain] : partitions) {
    if (region.starts_with(prefix)) return domain;
  }
  return "amazonaws.com";
}

// A certificate's wildcard does not cover a name with dots.
bool fits_in_host(std::string_view bucket, bool may_have_dots) {
  const bool is_plain =
      bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == bucket.npos;
  return is_plain && bucket.size() >= 3 && bucket.size() <= 63 && !bucket.starts_with('-') &&
         !bucket.ends_with('-') && (may_have_dots || bucket.find('.') == bucket.npos);
}

bool has_ip_address(std::string_view endpoint) {
  const std::string_view rest = endpoint.substr(endpoint.find("://") + 3);
  const std::string_view host = rest.substr(0, rest.find_first_of(":/"));
  return host.starts_with('[') || host.find_first_not_of("0123456789.") == host.npos;
}

// These kinds of bucket have hosts and signatures of their own.
void refuse_special_bucket(const std::string& bucket) {
  const bool is_express = bucket.ends_with("--x-s3") || bucket.ends_with("--xa-s3");
  if (!is_express && !bucket.ends_with("--op-s3")) return;
  throw Error(Fault{.cause = text("{} belongs to {}, which is not supported", quote(bucket),
                                  is_express ? "S3 Express One Zone" : "S3 on Outposts"),
                    .advice = "Use a general purpose bucket"});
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

Settings::Settings(const std::string& bucket)
    : profile_name(
          first_of({variable("AWS_PROFILE"), variable("AWS_DEFAULT_PROFILE"), "default"})) {
  refuse_special_bucket(bucket);
  Sections config = read_aws_file("AWS_CONFIG_FILE", ".aws/config");
  Sections secrets = read_aws_file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
  const std::string section = "profile " + profile_name;
  if (profile_name != "default" && !config.contains(section) && !secrets.contains(profile_name)) {
    refuse("there is no AWS profile {}; in the config file its section must be [profile NAME]",
           quote(profile_name));
  }
  in_config = config[section];
  if (profile_name == "default") in_config.merge(config["default"]);
  in_credentials = secrets[profile_name];

  const auto is_set = [&](const char* name, const std::string& in_profile) {
    return is_true(first_of({variable(name), in_profile}));
  };
  uses_fips = is_set("AWS_USE_FIPS_ENDPOINT", of_profile("use_fips_endpoint"));
  const std::string dual_stack = of_profile("s3.use_dualstack_endpoint");
  uses_dual_stack = dual_stack.empty()
                        ? is_set("AWS_USE_DUALSTACK_ENDPOINT", of_profile("use_dualstack_endpoint"))
                        : is_true(dual_stack);
  if (!is_set("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
              of_profile("ignore_configured_endpoint_urls"))) {
    // Without its section, the profile would send the data to Amazon and not to the meant server.
    const std::string services = of_profile("services");
    if (!services.empty() && !config.contains("services " + services)) {
      refuse("the AWS profile names the section [services {}], which is missing",
             printable(services));
    }
    endpoint =
        first_of({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                  config["services " + services]["s3.endpoint_url"], of_profile("endpoint_url")});
  }
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const bool is_http = endpoint.starts_with("http://") || endpoint.starts_with("https://");
  if (!endpoint.empty() && (!is_http || endpoint.find_first_of("@?#") != endpoint.npos)) {
    refuse("the S3 endpoint must start with http:// or https://, and have no user or query");
  }
  region = first_of(
      {variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"), of_profile("region"), "us-east-1"});
  if (region == "aws-global") region = "us-east-1";
  if (!is_region(region)) refuse("{} is not the name of a region", quote(region));
  addressing_style = first_of(
      {variable("DSCHECKPOINT_S3_ADDRESSING_STYLE"), of_profile("s3.addressing_style"), "auto"});
  if (addressing_style != "auto" && addressing_style != "path" && addressing_style != "virtual") {
    refuse("the addressing style is {}, and must be auto, path or virtual",
           quote(addressing_style));
  }
  if (!endpoint.starts_with("http://")) trust = trust_for(of_profile("ca_bundle"));
  const std::string attempts = first_of({variable("AWS_MAX_ATTEMPTS"), of_profile("max_attempts")});
  if (attempts.empty()) return;
  most_attempts =
      std::max(1U, static_cast<unsigned>(bucket::positive_setting("max_attempts", attempts, 1)));
}

std::string Settings::of_profile(const std::string& name) const {
  return first_of({value_in(in_credentials, name), value_in(in_config, name)});
}

std::string Settings::url_of(const std::string& bucket, const std::string& in_region) const {
  const std::string base =
      !endpoint.empty()
          ? endpoint
          : text("https://s3{}{}.{}.{}", uses_fips ? "-fips" : "",
                 uses_dual_stack ? ".dualstack" : "", in_region, domain_of(in_region));
  const bool is_wanted =
      addressing_style == "auto" ? endpoint.empty() : addressing_style == "virtual";
  if (!is_wanted || !fits_in_host(bucket, base.starts_with("http://")) || has_ip_address(base)) {
    return text("{}/{}", base, bucket);
  }
  return std::string(base).insert(base.find("://") + 3, bucket + ".");
}

} // namespace dscheckpoint::store::s3
