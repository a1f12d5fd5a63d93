// Everything that a run tells its caller: lines or one JSON object, messages, and the exit code.
#pragma once

#include "app/progress_bar.hpp"
#include "dscheckpoint/error.hpp"
#include "format/json.hpp"

namespace dscheckpoint::cli {

enum class Tone { plain, good, doubtful, bad }; // shown by colour on a terminal

class Report {
public:
  bool json = false;
  bool quiet = false;

  // A line of the result, dropped under --json and --quiet. Control characters in it are escaped.
  void line(std::string_view value);
  void line(std::string_view before, std::string_view stressed, Tone tone,
            std::string_view after = {});
  // The program's own text, such as the help, which is printed as it is and in every mode.
  void print(std::string_view value);
  void warn(std::string_view value) { message("warning", value); }
  void progress(const Progress& progress);

  // Members of the JSON object. Each is added whole, so an exception cannot leave half of one.
  void field(std::string key, std::uint64_t value);
  void field(std::string key, std::string_view value);
  void field(std::string key, json::Writer value);

  // Adds to the run's totals, and shows the fallbacks and warnings that have not been shown yet.
  void add_statistics(const Statistics& statistics);
  // Faults that the command went on after. The gravest of them gives the exit code.
  void add_faults(std::span<const Fault> faults);
  // The failure that ended the command. It gives the exit code, whatever was added before.
  void stopped_by(const Error& error);

  // "0.52 s (1.20 GiB/s)", for the time since the run began.
  [[nodiscard]] std::string timing(std::uint64_t bytes) const;

  // Prints the JSON object, if there is to be one, and returns the exit code.
  [[nodiscard]] int finish();

private:
  void message(std::string_view label, std::string_view value);
  void add_messages(std::string_view label, const std::vector<std::string>& from,
                    std::vector<std::string>& to);
  [[nodiscard]] double seconds() const;
  [[nodiscard]] const Fault* decisive_fault() const;
  [[nodiscard]] int exit_code() const;
  [[nodiscard]] std::string json_object() const;

  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  ProgressBar bar_;
  std::vector<std::pair<std::string, std::string>> fields_; // keys and JSON texts
  std::optional<Statistics> statistics_;
  std::vector<Fault> faults_;
  std::optional<Fault> stopping_fault_;
  int output_code_ = 0; // the OS code of the first failed write to stdout
};

} // namespace dscheckpoint::cli
