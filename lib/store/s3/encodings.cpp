#include "store/s3/encodings.hpp"

#include "base/text.hpp"

#include <algorithm>
#include <chrono>

namespace dscheckpoint::store::s3 {
namespace {

// Takes `count` digits from the front of `rest`, and then one of `separators` if it is there.
// Returns -1 if the digits are missing.
int take_digits(std::string_view& rest, std::size_t count, std::string_view separators) {
  if (rest.size() < count || rest.find_first_not_of("0123456789") < count) return -1;
  int value = 0;
  for (const char digit : rest.substr(0, count)) value = 10 * value + (digit - '0');
  rest.remove_prefix(count);
  if (rest.find_first_of(separators) == 0) rest.remove_prefix(1);
  return value;
}

std::optional<std::chrono::minutes> parse_zone(std::string_view zone) {
  if (zone.empty() || zone == "Z" || zone == "z" || zone == "UTC") return std::chrono::minutes(0);
  if (zone[0] != '+' && zone[0] != '-') return std::nullopt;
  const int direction = zone[0] == '+' ? 1 : -1;
  zone.remove_prefix(1);
  const int hours = take_digits(zone, 2, ":");
  const int minutes = zone.empty() ? 0 : take_digits(zone, 2, "");
  if (hours < 0 || minutes < 0 || !zone.empty()) return std::nullopt;
  return std::chrono::minutes(direction * (60 * hours + minutes));
}

} // namespace

std::string lower_case(std::string_view ascii) {
  std::string out(ascii);
  for (char& letter : out) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return out;
}

std::string trimmed(std::string_view line) {
  constexpr std::string_view space = " \t\r\n";
  const std::size_t start = line.find_first_not_of(space);
  if (start == line.npos) return {};
  return std::string(line.substr(start, line.find_last_not_of(space) + 1 - start));
}

std::optional<std::time_t> parse_iso_date(std::string_view spelling) {
  namespace chrono = std::chrono;
  const int year = take_digits(spelling, 4, "-");
  const int month = take_digits(spelling, 2, "-");
  const int day = take_digits(spelling, 2, "Tt ");
  const int hour = take_digits(spelling, 2, ":");
  const int minute = take_digits(spelling, 2, ":");
  const int second = take_digits(spelling, 2, "");
  spelling.remove_prefix(std::min(spelling.find_first_not_of(".0123456789"), spelling.size()));
  const std::optional<chrono::minutes> zone = parse_zone(spelling);
  if (!zone || std::min({year, month, day, hour, minute, second}) < 0) return std::nullopt;
  const chrono::year_month_day date = chrono::year(year) / month / day;
  if (!date.ok() || hour > 23 || minute > 59 || second > 60) return std::nullopt;
  const chrono::sys_seconds midnight = chrono::sys_days(date);
  const chrono::seconds time_of_day(3600 * hour + 60 * minute + second);
  return (midnight + time_of_day - *zone).time_since_epoch().count();
}

std::string compact_iso_date(std::time_t moment) {
  namespace chrono = std::chrono;
  const chrono::sys_seconds point{chrono::seconds(moment)};
  const chrono::sys_days midnight = chrono::floor<chrono::days>(point);
  const chrono::year_month_day date(midnight);
  const chrono::hh_mm_ss time(point - midnight);
  return text("{:04}{:02}{:02}T{:02}{:02}{:02}Z", static_cast<int>(date.year()),
              static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
              time.hours().count(), time.minutes().count(), time.seconds().count());
}

} // namespace dscheckpoint::store::s3
