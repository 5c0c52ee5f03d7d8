// Builds elements. Strings become text nodes, so users' text is never read as HTML.
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

// Changes only what differs, so that focus, selections and clicks survive a refresh.
export function patch(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName || old.dataset?.key !== next.dataset?.key) {
      const moved = next.dataset?.key && [...parent.children].find((c) => c.dataset.key === next.dataset.key);
      parent.insertBefore(moved || next, old);
      if (moved) update(moved, next);
    } else if (old instanceof Text) old.data === next.data || (old.data = next.data);
    else update(old, next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, next) {
  for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = next.onclick;
  old.onchange = next.onchange;
  if (next.type === "checkbox") old.checked = next.checked;
  patch(old, ...next.childNodes);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

// A column is a title, or [title, class].
export function table(columns, rows) {
  const heading = (column) => {
    const [title, kind] = [column].flat();
    return h("th", { scope: "col", class: kind }, title);
  };
  const row = ({ key, cells }) =>
    h(
      "tr",
      { "data-key": key },
      cells.map((cell, i) => {
        const [title, kind] = [columns[i]].flat();
        return h("td", { class: kind, "data-title": typeof title === "string" && title }, cell);
      }),
    );
  const inner = h(
    "table",
    {},
    h("thead", {}, h("tr", {}, columns.map(heading))),
    h("tbody", {}, rows.map(row)),
  );
  return h("div", { class: "card scrolls", tabindex: 0 }, inner);
}

export function card(title, hint, ...content) {
  return h(
    "section",
    { class: "card" },
    h("h2", {}, title),
    hint && h("p", { class: "hint" }, hint),
    content,
  );
}

export function note(kind, ...content) {
  return h("p", { class: `note ${kind}`, role: kind === "bad" && "alert" }, content);
}

// Shows what went wrong where it cannot be missed, however far the page is scrolled.
export function alarm(parent, ...texts) {
  patch(
    parent,
    texts.map((text) => note("bad", text)),
  );
  if (texts.length) bringIntoView(Object.assign(parent, { tabIndex: -1 }));
}

export function bringIntoView(element) {
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "center" });
}

export function empty(title, ...content) {
  return h("div", { class: "card empty" }, h("h2", {}, title), content);
}

export function loading() {
  return h("p", { class: "hint" }, "Loading…");
}

// Radio buttons in a row.
export function choice(legend, options, chosen, onchoose) {
  const option = ([value, title]) =>
    h(
      "label",
      {},
      h("input", { type: "radio", name: legend, checked: value === chosen, onchange: () => onchoose(value) }),
      title,
    );
  return h(
    "div",
    { class: "choice", role: "radiogroup", "aria-label": legend },
    h("span", {}, legend),
    Object.entries(options).map(option),
  );
}
