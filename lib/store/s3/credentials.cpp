#include "store/s3/credentials.hpp"

#include "aio/command.hpp"
#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "format/json.hpp"
#include "store/registry.hpp"
#include "store/s3/encodings.hpp"

#include <limits>
#include <mutex>
#include <thread>

namespace dscheckpoint::store::s3 {
namespace {

struct Issued {
  Credentials credentials;
  std::time_t refresh_at = 0;
  std::time_t expires_at = 0;
};

struct IssuedByCommand {
  std::recursive_mutex mutex; // a signal handler may save while its thread waits for a command
  std::map<std::pair<std::string, std::string>, Issued> all; // by profile and command
};

[[noreturn]] void lack_credentials(ErrorKind kind, std::string cause) {
  throw Error(Fault{.kind = kind,
                    .cause = std::move(cause),
                    .advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the AWS "
                              "profile keys or a working credential_process"});
}

Credentials checked(Credentials found) {
  for (const std::string* part : {&found.key_id, &found.secret, &found.token}) {
    if (printable(*part) == *part) continue;
    lack_credentials(ErrorKind::usage, "the AWS credentials hold a line break or the like");
  }
  if (found.key_id.empty() || found.secret.empty()) {
    lack_credentials(ErrorKind::usage, "the AWS credentials lack their key ID or their secret");
  }
  return found;
}

// Neither the command nor its output is ever shown, as both may hold a secret.
Issued issued_in(const std::optional<std::string>& output, bool has_timed_out) {
  constexpr std::time_t never = std::numeric_limits<std::time_t>::max();
  constexpr std::time_t longest_margin = 600;
  if (has_timed_out) {
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = "the credential process did not end in time",
                      .advice = "Run it by hand to see what it waits for, or give it longer with "
                                "DSCHECKPOINT_S3_TIMEOUT"});
  }
  if (!output) lack_credentials(ErrorKind::io, "the credential process has failed");
  Issued issued{{}, never, never};
  try {
    const json::Document document(*output);
    const auto member = [&](std::string_view name) {
      const std::optional<json::Value> found = document.root().find(name);
      return std::string(found && found->type() != json::Type::null ? found->string() : "");
    };
    if (document.root().at("Version").whole() != 1) malformed("its version is unknown");
    issued.credentials = {member("AccessKeyId"), member("SecretAccessKey"), member("SessionToken")};
    if (const std::string expiry = member("Expiration"); !expiry.empty()) {
      const std::optional<std::time_t> end = parse_iso_date(expiry);
      if (!end) malformed("its expiration is no date");
      issued.expires_at = *end;
      issued.refresh_at = *end - std::min(longest_margin, (*end - std::time(nullptr)) / 2);
    }
  } catch (const Error&) {
    lack_credentials(ErrorKind::io,
                     "the credential process did not print the JSON that AWS defines");
  }
  checked(issued.credentials);
  return issued;
}

// A profile's three parts must come from one file. aws_security_token is the token's older name.
Credentials keys_in(const Profile& profile) {
  const std::string token = value_in(profile, "aws_security_token");
  return {value_in(profile, "aws_access_key_id"), value_in(profile, "aws_secret_access_key"),
          token.empty() ? value_in(profile, "aws_session_token") : token};
}

} // namespace

CredentialSource::CredentialSource(const Settings& settings)
    : fixed_{variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
             variable("AWS_SESSION_TOKEN")},
      profile_name_(settings.profile_name) {
  if (fixed_.token.empty()) fixed_.token = variable("AWS_SECURITY_TOKEN");
  // The order is botocore's. A role comes before the profile's keys, which may only be there to
  // assume it.
  const bool has_role = !settings.of_profile("role_arn").empty() ||
                        !settings.of_profile("sso_role_name").empty() ||
                        !variable("AWS_WEB_IDENTITY_TOKEN_FILE").empty();
  if (fixed_.key_id.empty() && !has_role) {
    fixed_ = keys_in(settings.in_credentials);
    command_ = settings.of_profile("credential_process");
    if (fixed_.key_id.empty() && command_.empty()) fixed_ = keys_in(settings.in_config);
  }
  if (!fixed_.key_id.empty()) {
    checked(fixed_);
    command_.clear();
    return;
  }
  if (command_.empty()) command_ = last_credential_process();
  if (!command_.empty()) return;
  lack_credentials(ErrorKind::usage, has_role
                                         ? "a role is configured, and only botocore assumes one"
                                         : "no AWS credentials were found");
}

Credentials CredentialSource::get(const std::optional<Credentials>& rejected,
                                  std::chrono::milliseconds timeout,
                                  const std::function<void()>& heed) const {
  if (command_.empty()) return fixed_;
  auto& cache = aio::per_process<IssuedByCommand>();
  // The wait for another thread's command counts, so that threads do not time out one by one.
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::unique_lock lock(cache.mutex, std::try_to_lock);
  while (!lock && !lock.try_lock()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    heed();
  }
  Issued& issued = cache.all[{profile_name_, command_}];
  const bool is_rejected = issued.credentials == rejected;
  if (std::time(nullptr) < issued.refresh_at && !is_rejected) return issued.credentials;
  bool has_timed_out = false;
  const std::optional<std::string> output = aio::output_of(command_, [&] {
    heed();
    has_timed_out = std::chrono::steady_clock::now() > deadline;
    return !has_timed_out;
  });
  try {
    issued = issued_in(output, has_timed_out);
  } catch (const Error&) {
    const std::time_t now = std::time(nullptr);
    if (is_rejected || now >= issued.expires_at) throw;
    issued.refresh_at = now + (issued.expires_at - now) / 4; // the old ones still work
  }
  return issued.credentials;
}

} // namespace dscheckpoint::store::s3
