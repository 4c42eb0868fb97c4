#include "planner/ops/registry/registry.h"

#include <algorithm>
#include <stdexcept>

#include "planner/base/text.h"
#include "planner/ops/registry/forms.h"
#include "planner/ops/registry/operator_names.h"

namespace dtplan {

void Registry::define(std::string_view signature, OpTraits traits, BodyWriter write) {
  define({.signature = Signature::parse(signature), .write = std::move(write), .traits = traits});
}

void Registry::define(Definition definition) {
  std::vector<DefinitionPtr>& overloads = definitions_[definition.signature.name];
  overloads.push_back(std::make_shared<const Definition>(std::move(definition)));
}

void Registry::set_derivative(std::string_view name, Derivative derivative) {
  const OperatorName parsed = parse_name(name);
  const std::string overload = parsed.overload.empty() ? "default" : parsed.overload;
  for (DefinitionPtr& definition : definitions_.at(parsed.base)) {
    if (std::ranges::count(definition->signature.overloads, overload) == 0) continue;
    auto changed = std::make_shared<Definition>(*definition);
    changed->derivative = std::move(derivative);
    definition = std::move(changed);
    return;
  }
  throw std::logic_error(fmt::format("{} has a derivative, but no definition", name));
}

const std::vector<DefinitionPtr>& Registry::definitions(const std::string& base) const {
  static const std::vector<DefinitionPtr> none;
  if (const auto found = definitions_.find(base); found != definitions_.end()) return found->second;
  return parent_ ? parent_->definitions(base) : none;
}

std::vector<DefinitionPtr> Registry::sources_of(const std::string& base) const {
  std::vector<DefinitionPtr> sources;
  for (const std::string& name : source_names(base)) {
    const std::vector<DefinitionPtr>& found = definitions(name);
    sources.insert(sources.end(), found.begin(), found.end());
  }
  return sources;
}

std::vector<DefinitionPtr> Registry::definitions_behind(const std::string& base) const {
  return definitions(base).empty() ? sources_of(without_in_place(base)) : definitions(base);
}

bool Registry::lacks_namespace(const std::string& name) const {
  const size_t dot = name.find('.');
  if (dot == std::string::npos || name.starts_with('_')) return true;
  if (name.starts_with("aten.")) return false;
  const std::string in_aten = "aten." + name.substr(0, dot);
  return !definitions(in_aten).empty() || !definitions(without_in_place(in_aten)).empty();
}

OperatorName Registry::parse_name(std::string_view written) const {
  std::string name = dotted_name(written);
  if (lacks_namespace(name)) name.insert(0, "aten.");
  const size_t end = name.find('.', name.find('.') + 1);
  return {name.substr(0, end), end == std::string::npos ? "" : name.substr(end + 1)};
}

Resolution Registry::resolve_wrapped(const WrappingForm& form, std::string_view name,
                                     const std::vector<Argument>& arguments) const {
  require(name.size() < 1024, "the operator's name is too long");  // Forms nest, and this recurses.
  std::vector<Argument> own = arguments;
  std::erase_if(own, [&](const Argument& argument) { return form.added.find(argument.name) != nullptr; });
  const size_t start = form.name.size() + 1;
  const Resolution inner = resolve(name.substr(start, name.size() - start - 1), own);
  if (!inner.definition) return {std::string(name), nullptr};
  const auto derived = std::make_shared<const Definition>(form.of(inner.definition));
  const std::string mismatch = derived->signature.mismatch(arguments);
  require(mismatch.empty(), "{}", mismatch);
  return {fmt::format("{}({})", form.name, inner.name), derived};
}

Resolution Registry::resolve(std::string_view name, const std::vector<Argument>& arguments) const {
  if (const WrappingForm* form = wrapping_form(name)) return resolve_wrapped(*form, name, arguments);
  const OperatorName parsed = parse_name(name);
  const std::string& base = parsed.base;
  const std::string& overload = parsed.overload;
  std::string complaint;
  const auto suits = [&](const Signature& signature) {
    const std::string mismatch = signature.mismatch(arguments);
    if (complaint.empty() && !mismatch.empty())
      complaint = fmt::format("{}; {} takes ({})", mismatch, base, signature.parameter_text);
    return mismatch.empty();
  };
  const auto named = [&](const std::string& otherwise, DefinitionPtr definition) {
    return Resolution{base + "." + (overload.empty() ? otherwise : overload), std::move(definition)};
  };

  for (const DefinitionPtr& definition : definitions(base)) {
    const std::vector<std::string>& overloads = definition->signature.overloads;
    if ((overload.empty() || std::ranges::count(overloads, overload) > 0) && suits(definition->signature))
      return named(overloads[0], definition);
  }
  const std::vector<std::string> targets = out_arguments(base, overload);
  if (std::ranges::count(arguments, targets[0], &Argument::name) > 0) {
    if (!overload.empty()) complaint.clear();
    for (const DefinitionPtr& source : sources_of(base)) {
      auto derived = std::make_shared<const Definition>(out_form(source, targets));
      if (suits(derived->signature)) return named("out", std::move(derived));
    }
  }
  if (definitions(base).empty()) {
    for (const DefinitionPtr& source : sources_of(without_in_place(base))) {
      if (suits(source->signature))
        return named(source->signature.overloads[0],
                     std::make_shared<const Definition>(in_place_form(source)));
    }
  }
  if (!complaint.empty()) throw InputError("{}", complaint);
  return {overload.empty() ? base : base + "." + overload, nullptr};
}

std::vector<std::string> Registry::names() const {
  std::vector<std::string> result = parent_ ? parent_->names() : std::vector<std::string>{};
  for (const auto& [base, definitions] : definitions_) {
    for (const DefinitionPtr& definition : definitions) {
      for (const std::string& overload : definition->signature.overloads)
        result.push_back(fmt::format("{}.{}", base, overload));
    }
  }
  for (const std::string& form : known_form_names()) {
    const std::string base = element_operator(parse_name("aten." + form).base);
    if (!definitions_behind(base).empty()) result.push_back("aten." + form);
  }
  std::ranges::sort(result);
  result.erase(std::unique(result.begin(), result.end()), result.end());
  return result;
}

std::string operator_hint(const Registry& registry, std::string_view written) {
  const std::vector<std::string> names = registry.names();
  const OperatorName name = registry.parse_name(written);
  const std::string whole = name.base + "." + (name.overload.empty() ? "default" : name.overload);
  std::vector<std::string> bases;
  for (const std::string& known : names) bases.push_back(known.substr(0, known.rfind('.')));
  std::string hint = did_you_mean(whole, names);
  if (hint.empty()) hint = did_you_mean(name.base, bases);
  return hint.empty() ? did_you_mean("aten." + name.base, names) : hint;
}

}  // namespace dtplan
