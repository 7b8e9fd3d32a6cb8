BEGIN TRANSACTION;
CREATE TABLE files (
    path BLOB, output TEXT, seen TEXT, version TEXT, at REAL, PRIMARY KEY (path, output)
);
INSERT INTO "files" VALUES(X'2F6E6F6E6578697374656E742F70726F6A6563742F6F75742F61','ccf95af43a1b3b1fb33fb81034fe760e','1-2-3-4','2f',1.79858417859647703174e+09);
CREATE TABLE outputs (
    container TEXT, number INTEGER, place BLOB, aside INTEGER, at REAL,
    PRIMARY KEY (container, number)
);
INSERT INTO "outputs" VALUES('a-container',0,X'2F6E6F6E6578697374656E742F70726F6A6563742F6F7574',0,1.79858417859633541108e+09);
CREATE TABLE runs (
    area TEXT PRIMARY KEY, folder BLOB, places TEXT, outputs TEXT, at REAL
);
INSERT INTO "runs" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa',X'2F6E6F6E6578697374656E742F70726F6A656374','{"/nonexistent/project/out": "out"}','["ccf95af43a1b3b1fb33fb81034fe760e"]',1.79858417859605932234e+09);
CREATE INDEX files_by_output ON files (output);
CREATE INDEX runs_by_age ON runs (at);
CREATE INDEX outputs_by_age ON outputs (at);
CREATE INDEX files_by_age ON files (at);
COMMIT;
