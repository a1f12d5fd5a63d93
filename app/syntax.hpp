// What a command accepts, as plain data. Only parser.cpp knows the library that reads it.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <vector>

namespace dscheckpoint::cli {

using Take = std::function<void(const std::string&)>;

struct Option {
  std::string name;       // "--threads"
  std::string value_name; // "N"; empty for a flag
  std::string help;
  Take take; // called for each use, in order; throws ErrorKind::usage for a bad value
  std::string heading;
};

struct Syntax {
  static constexpr std::size_t any_number = std::numeric_limits<std::size_t>::max();

  std::string operands; // "SRC... CKPT"
  std::size_t fewest_operands = 0;
  std::size_t most_operands = 0;
  std::string details; // follows the options in the help
  std::vector<Option> options;
  std::string heading = "Options"; // of the options that are declared next

  void operand_list(std::string names, std::size_t fewest, std::size_t most);

  // The targets must outlive the parse. Where a single value is given twice, the last one holds.
  void flag(std::string name, std::string help, bool& target, bool value = true);
  void count(std::string name, std::string help, unsigned& target);
  void size(std::string name, std::string help, std::uint64_t& target);
  void share(std::string name, std::string help, std::function<void(double)> take); // "2%"
  void value(std::string name, std::string value_name, std::string help, Take take);
};

// "; did you mean '--overwrite'?", or nothing if none of the choices is near.
std::string suggestion(std::string_view typed, const std::vector<std::string_view>& choices);

} // namespace dscheckpoint::cli
