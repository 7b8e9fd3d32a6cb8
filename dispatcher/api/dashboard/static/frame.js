// What stands around the pages: the header, the login, and notices.

import { h, update } from "./dom.js";

const NOTICE_MS = 5000;

let noticeTimer;

export function drawHeader({ user, arvados }, path, logOut) {
  const links = [["", "Overview"], ["containers", "Containers"], !arvados && ["spend", "Spend"]];
  update(document.querySelector("header"), [
    h("a.brand", { href: "#/" }, h("img", { src: "dashboard/static/icon.svg", alt: "" }), "crunch-dispatch"),
    user && h("nav", links.filter(Boolean).map(([to, text]) =>
      h("a", { href: `#/${to}`, "aria-current": to === path && "page" }, text))),
    user && h("div.who", h("span.quiet", user), h("button", { onclick: logOut }, "Log out")),
  ]);
}

export function loginForm(logIn, failure) {
  const onsubmit = (event) => {
    event.preventDefault();
    logIn(event.target.elements.token.value);
  };
  return h("form.card.login", { onsubmit },
    h("h1", "Log in"),
    h("input", { hidden: true, autocomplete: "username", value: "crunch-dispatch" }),
    h("label", "Token", h("input", { name: "token", type: "password", required: true, autocomplete: "current-password" })),
    h("button.primary", "Log in"),
    h("p", { role: "alert", "data-tone": "failed" }, failure),
    h("p.quiet", "Give ", h("code", "ManagementToken"), ", or your own user's token. With no config file, it is in the file ",
      h("code", "token"), " in the state directory."));
}

export function notify(text, tone = "", lasting = false) {
  const notice = document.querySelector("#notice");
  clearTimeout(noticeTimer);
  if (notice.textContent !== text) notice.textContent = text;
  notice.dataset.tone = tone;
  if (text && !lasting) noticeTimer = setTimeout(() => notify(""), NOTICE_MS);
}
