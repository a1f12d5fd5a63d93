#include "format/state/merge.hpp"

#include "base/failure.hpp"

#include <algorithm>
#include <map>

namespace dscheckpoint::state {
namespace {

std::string json_text(const json::Value& value) { return json::Writer().copy(value).take(); }

} // namespace

struct StateMerger::Branch {
  Branch(const json::Value& value, std::uint32_t from, std::string_view name = {},
         bool in_union = false)
      : key(name), type(value.type()), rank(from),
        is_union(!in_union && name == union_key && type == json::Type::object) {
    if (type == json::Type::array) {
      for (const json::Value& element : value.elements()) children.emplace_back(element, rank);
    } else if (type == json::Type::object) {
      for (const json::Member& member : value.members()) adopt(member, rank);
    } else {
      scalar = json_text(value);
    }
  }

  void adopt(const json::Member& member, std::uint32_t from) {
    if (is_union) places.emplace(member.key, children.size());
    children.emplace_back(member.value, from, member.key, is_union);
  }

  // `trail` holds the keys of the unions that lead here.
  void merge(const json::Value& value, std::uint32_t from, std::vector<std::string_view>& trail) {
    if (value.type() != type) refuse_other(value, from, trail);
    if (type == json::Type::array) {
      const std::vector<json::Value> elements = value.elements();
      if (elements.size() != children.size()) refuse_other(value, from, trail);
      for (std::size_t i = 0; i < children.size(); ++i) children[i].merge(elements[i], from, trail);
    } else if (is_union) {
      for (const json::Member& member : value.members()) merge_member(member, from, trail);
    } else if (type == json::Type::object) {
      const std::vector<json::Member> members = value.members();
      if (!std::ranges::equal(members, children, {}, &json::Member::key, &Branch::key)) {
        refuse_other(value, from, trail);
      }
      for (std::size_t i = 0; i < children.size(); ++i) {
        children[i].merge(members[i].value, from, trail);
      }
    } else if (json_text(value) != scalar) {
      refuse_other(value, from, trail);
    }
  }

  void merge_member(const json::Member& member, std::uint32_t from,
                    std::vector<std::string_view>& trail) {
    const auto place = places.find(member.key);
    if (place == places.end()) return adopt(member, from);
    trail.push_back(member.key);
    children[place->second].merge(member.value, from, trail);
    trail.pop_back();
  }

  [[noreturn]] void refuse_other(const json::Value& value, std::uint32_t from,
                                 const std::vector<std::string_view>& trail) const {
    std::string place;
    for (const std::string_view step : trail) place += text("{}{}", place.empty() ? "" : ".", step);
    json::Writer own;
    write(own);
    throw Error(Fault{
        .kind = ErrorKind::usage,
        .cause = text("the state differs between the ranks{}: rank {} has {}, and rank {} has {}",
                      trail.empty() ? "" : " at " + quote(place), rank, quote(own.take()), from,
                      quote(json_text(value))),
        .advice = "Make it the same on all ranks, or keep each rank's (in Python, with PerRank)"});
  }

  void write(json::Writer& out) const {
    if (type == json::Type::array) {
      out.begin_array();
      for (const Branch& child : children) child.write(out);
      out.end_array();
    } else if (type == json::Type::object) {
      out.begin_object();
      for (const Branch& child : children) child.write(out.key(child.key));
      out.end_object();
    } else {
      out.raw(scalar);
    }
  }

  std::string key; // in the object that holds it
  json::Type type;
  std::uint32_t rank; // the first that gave it
  bool is_union;
  std::string scalar;
  std::vector<Branch> children;
  std::map<std::string, std::size_t, std::less<>> places; // of a union's children, by key
};

StateMerger::StateMerger() = default;
StateMerger::~StateMerger() = default;

void StateMerger::add(std::uint32_t rank, const std::string& state) {
  if (state.empty() || state == first_) return;
  if (first_.empty()) {
    first_ = state;
    first_rank_ = rank;
    return;
  }
  if (!root_) root_ = std::make_unique<Branch>(json::Document(first_).root(), first_rank_);
  std::vector<std::string_view> trail;
  root_->merge(json::Document(state).root(), rank, trail);
}

std::string StateMerger::merged() const {
  if (!root_) return first_;
  json::Writer out;
  root_->write(out);
  return out.take();
}

} // namespace dscheckpoint::state
