#include "app/report.hpp"

#include "aio/os.hpp"
#include "app/console.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/reader.hpp"

#include <algorithm>
#include <cstdlib>

namespace dscheckpoint::cli {
namespace {

namespace console = aio::console;

int exit_code_for(ErrorKind kind) {
  switch (kind) {
  case ErrorKind::damaged:
  case ErrorKind::flagged: return 1;
  case ErrorKind::usage:
  case ErrorKind::exists: return 2;
  case ErrorKind::incomplete: return 3;
  case ErrorKind::io: return 4;
  case ErrorKind::interrupted: return 128 + console::stop_signal();
  }
  return 4;
}

std::string coloured(console::Output output, std::string_view value, Tone tone) {
  const char* refusal = std::getenv("NO_COLOR");
  if (tone == Tone::plain || (refusal != nullptr && *refusal != '\0') ||
      !console::enable_colour(output)) {
    return printable(value);
  }
  return text("\x1b[{}m{}\x1b[0m",
              tone == Tone::good  ? 32
              : tone == Tone::bad ? 31
                                  : 33,
              printable(value));
}

// A property holds for the total if it holds for each part that moved blocks.
void add_engine_facts(const Statistics& part, Statistics& total) {
  if (part.backend == Backend::automatic) return;
  const bool first = total.backend == Backend::automatic;
  total.direct_io = part.direct_io && (first || total.direct_io);
  total.memory_locked = part.memory_locked && (first || total.memory_locked);
  if (total.backend != Backend::threads) total.backend = part.backend;
}

} // namespace

void Report::line(std::string_view value) {
  if (!json && !quiet) print(printable(value) + "\n");
}

void Report::line(std::string_view before, std::string_view stressed, Tone tone,
                  std::string_view after) {
  if (json || quiet) return;
  print(printable(before) + coloured(console::Output::results, stressed, tone) + printable(after) +
        "\n");
}

void Report::print(std::string_view value) {
  bar_.clear();
  if (output_code_ == 0) output_code_ = console::write(console::Output::results, value);
}

void Report::progress(const Progress& progress) {
  if (!quiet) bar_.show(progress);
}

void Report::field(std::string key, std::uint64_t value) {
  fields_.emplace_back(std::move(key), std::to_string(value));
}

void Report::field(std::string key, std::string_view value) {
  fields_.emplace_back(std::move(key), json::Writer().string(value).take());
}

void Report::field(std::string key, json::Writer value) {
  fields_.emplace_back(std::move(key), value.take());
}

void Report::add_statistics(const Statistics& statistics) {
  Statistics& total = statistics_ ? *statistics_ : statistics_.emplace();
  add_engine_facts(statistics, total);
  total.bytes_read += statistics.bytes_read;
  total.bytes_written += statistics.bytes_written;
  total.transfers += statistics.transfers;
  total.short_transfers += statistics.short_transfers;
  total.retries += statistics.retries;
  add_messages("note", statistics.fallbacks, total.fallbacks);
  add_messages("warning", statistics.warnings, total.warnings);
  if (statistics.short_transfers != 0) {
    message("note", text("{} of {} moved fewer bytes than asked", statistics.short_transfers,
                         counted(statistics.transfers, "transfer")));
  }
}

void Report::add_faults(std::span<const Fault> faults) {
  for (const Fault& fault : faults) {
    message("error", fault.describe());
    faults_.push_back(fault);
  }
}

void Report::stopped_by(const Error& error) {
  if (error.statistics() != nullptr) add_statistics(*error.statistics());
  stopping_fault_ = error.fault();
  add_faults(error.faults());
}

std::string Report::timing(std::uint64_t bytes) const {
  const double elapsed = seconds();
  return text("{:.2f} s ({})", elapsed, rate_text(bytes, elapsed));
}

int Report::finish() {
  bar_.clear();
  if (json) print(json_object());
  if (output_code_ == 0) return exit_code();

  const Fault fault{.kind = console::stop_signal() == 0 ? ErrorKind::io : ErrorKind::interrupted,
                    .cause = aio::code_text(output_code_),
                    .operation = "write",
                    .path = "standard output",
                    .os_code = output_code_,
                    .advice = faults_.empty() ? "The work was done; only its report is lost" : ""};
  // A reader such as `head` leaves on purpose, once it has what it wants.
  if (!console::is_broken_pipe(output_code_)) message("error", fault.describe());
  return faults_.empty() ? exit_code_for(fault.kind) : exit_code();
}

void Report::message(std::string_view label, std::string_view value) {
  bar_.clear();
  const Tone tone = label == "error"     ? Tone::bad
                    : label == "warning" ? Tone::doubtful
                                         : Tone::plain;
  // If stderr fails there is nowhere left to say so, and the exit code still tells the outcome.
  static_cast<void>(
      console::write(console::Output::messages,
                     text("dscheckpoint: {}: {}\n",
                          coloured(console::Output::messages, label, tone), printable(value))));
}

void Report::add_messages(std::string_view label, const std::vector<std::string>& from,
                          std::vector<std::string>& to) {
  for (const std::string& value : from) {
    if (std::ranges::find(to, value) != to.end()) continue;
    message(label, value);
    to.push_back(value);
  }
}

double Report::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count();
}

const Fault* Report::decisive_fault() const {
  if (stopping_fault_) return &*stopping_fault_;
  if (faults_.empty()) return nullptr;
  return &*std::ranges::find(faults_, gravest_kind(faults_), &Fault::kind);
}

int Report::exit_code() const {
  const Fault* fault = decisive_fault();
  return fault == nullptr ? 0 : exit_code_for(fault->kind);
}

std::string Report::json_object() const {
  json::Writer out;
  out.begin_object();
  out.key("ok").boolean(faults_.empty());
  out.key("exit_code").whole(static_cast<std::uint64_t>(exit_code()));
  for (const auto& [key, value] : fields_) out.key(key).raw(value);
  out.key("seconds").real(seconds());
  const auto object_or_null = [&](std::string_view key, const auto& value) {
    out.key(key);
    if (value) return write_json(out, *value);
    out.null();
  };
  object_or_null("statistics", statistics_);
  object_or_null("error", decisive_fault());
  write_json(out.key("faults"), faults_);
  return out.end_object().take() + "\n";
}

} // namespace dscheckpoint::cli
